from sqlgate.cli.main import main

main(prog_name="sqlgate")
