import sys

from distgemm.cli import main

sys.exit(main())
