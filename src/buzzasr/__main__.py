from buzzasr.cli.main import main

main()
