"""The web page of `tp console`: a Flask app that only reads run directories, through `tp.runs`.

Pages are Jinja templates, and what changes on them is fetched again as fragments or JSON. Dash hosts the matrix's AG
Grid, and Plotly's script comes from its wheel. It needs the extra ``console``, and never imports torch.
"""
