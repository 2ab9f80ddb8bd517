"""What a decoder's load leaves unimported, since every start would pay for it."""

from tests.support.processes import run_without_compiler


def test_chats_and_quantized_checkpoints_are_imported_only_when_they_are_used():
    code = """
    import aotc.runtime.loader, aotc.runtime.tasks.decoder.family
    packages = ("aotc.runtime.io.chat.", "aotc.runtime.weights.packed")
    result = sorted(name.rpartition(".")[2] for name in sys.modules if name.startswith(packages))
    """
    assert run_without_compiler(code) == ["options", "replies", "template"]
