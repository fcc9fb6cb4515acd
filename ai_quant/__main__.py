import sys

from ai_quant.app.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
