from fedsemi.cli import main

main()
