from pysoftmax.cli import main

main()
