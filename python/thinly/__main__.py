from thinly.cli import main

main()
