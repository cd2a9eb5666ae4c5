"""A raylet that release 0.3 started runs this path for its workers, also after the upgrade. Delete it after 0.4."""

from raybootd.patches.job.setup_worker import main

if __name__ == "__main__":
    main()
