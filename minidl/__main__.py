from minidl.cli import main

main()
