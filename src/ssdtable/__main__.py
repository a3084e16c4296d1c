import sys

from ssdtable.cli import main

sys.exit(main())
