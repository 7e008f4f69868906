"""The `baton` command, with stub workers."""

from deploy import cli, environment


def _prepare_then_replace(*arguments: object, prepare=environment.prepare_for_ray) -> None:
    prepare(*arguments)  # Before Ray is imported.
    from deploy.member import FACTORIES

    FACTORIES.update(prefill="stub_worker:StubWorker", decode="stub_worker:StubWorker")


if __name__ == "__main__":
    environment.prepare_for_ray = _prepare_then_replace
    cli.app()
