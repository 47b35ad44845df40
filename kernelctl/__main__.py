from kernelctl.cli import main

main(prog_name="kernelctl")
