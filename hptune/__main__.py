from hptune.cli.main import main

main()
