"""Takes out of Triton's interpreter one fault, and two kinds of idle work that take half of its time."""

import dataclasses

import triton
from triton.runtime import interpreter


def skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits for an assertion, which only a debugging build keeps."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_the_language_once_a_launch():
    """Each call of a kernel's helper searches `triton.language` for functions that the launch has replaced already."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_for_a_new_module(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_for_a_new_module, launch_afresh


def let_scalars_bound_loops():
    """Triton 3.6 turns arrays into integers in a way that numpy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_the_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if triton.__version__.startswith("3.6."):
        interpreter._patch_lang_tensor = patch_the_index_too
