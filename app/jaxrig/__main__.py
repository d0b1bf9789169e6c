import sys

from jaxrig.cli import main

sys.exit(main())
