"""The callback interface for progress reporting."""


class Progress:
    """Receives progress events from a long-running function, and ignores them.

    To display progress, override both methods and pass an instance as the function's `progress` argument.

    Example:
        >>> class PrintedProgress(Progress):
        ...     def begin_stage(self, stage, total=None):
        ...         print(stage)
        >>> PrintedProgress().begin_stage("Training", 100)
        Training
    """

    def begin_stage(self, stage: str, total: float | None = None) -> None:
        """Start a stage, which ends the previous one.

        Args:
            stage: A description for display, such as "Reading images".
            total: The stage's total amount of work, in the unit of `advance`, or None if it is unknown.
        """

    def advance(self, amount: float) -> None:
        """Record completed work in the current stage. An override must be thread-safe.

        Args:
            amount: The amount of work completed since the previous call.
        """


NULL_PROGRESS = Progress()
