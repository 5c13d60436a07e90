from tp.cli.main import main

main()
