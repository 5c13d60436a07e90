"""The name of `tp.node.rank` in the script of a job that tp 0.1.0 queued."""

from tp.node.rank import main

if __name__ == "__main__":
    main()
