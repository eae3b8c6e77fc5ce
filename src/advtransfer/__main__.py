from advtransfer.cli.main import main

main()
