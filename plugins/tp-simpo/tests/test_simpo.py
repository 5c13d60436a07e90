import tp_simpo

import tp


def test_it_keeps_the_contract():
    tp.check_plugin(tp_simpo)
