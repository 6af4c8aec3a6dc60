"""What `help` shows, and what a wrong argument says."""

import importlib
import importlib.util
import inspect
import pkgutil
import pydoc
import re

import pytest
from support import SAMPLE

import cuarrow
from cuarrow import compute

MODULES = ["cuarrow"] + [
    f"cuarrow.{module.name}"
    for module in pkgutil.iter_modules(cuarrow.__path__)
    if not module.name.startswith("_") and (module.name != "ray" or importlib.util.find_spec("ray"))
]


def public_items(module):
    for name in module.__all__:
        item = getattr(module, name)
        yield name, item
        for member in vars(item) if inspect.isclass(item) else ():
            found = getattr(item, member)
            if not member.startswith("_") and (callable(found) or inspect.isdatadescriptor(found)):
                yield f"{name}.{member}", found


def signature_of(item):
    """None for what is not called: a property, a module, an exception, or a class that only cuarrow makes."""
    if inspect.isclass(item) and (
        issubclass(item, Exception) or not {"__new__", "__init__"} & set(vars(item))
    ):
        return None
    return inspect.signature(item) if callable(item) else None


@pytest.mark.parametrize("name", MODULES)
def test_everything_public_has_a_docstring_and_a_signature(name):
    module = importlib.import_module(name)
    items, faults = list(public_items(module)), []
    for path, item in items:
        doc, signature = (item.__doc__ or "").strip(), signature_of(item)
        if not re.match(r"[A-Z`]\S*( \S+){2,}.*\.$", doc, re.DOTALL):
            faults.append(f"{path} has no sentence: {doc!r}")
        elif doc.splitlines()[0] not in pydoc.render_doc(item, renderer=pydoc.plaintext):
            faults.append(f"help does not show the docstring of {path}")
        if signature and re.search(r"\*_?args|Ellipsis", str(signature)):
            faults.append(f"{path} has the signature {signature}")
    assert items and module.__doc__ and faults == []


def test_a_wrong_argument_is_explained_in_pythons_words(out, path):
    batch, pool = cuarrow.record_batch(SAMPLE, out=out), cuarrow.Pool(out.device)
    stored = cuarrow.SpillStore(pool).put(batch.ensure_on(out=pool))
    for call, words in [
        (lambda: stored.get(columns="n"), "columns= takes a list of names, not str"),
        (lambda: batch.project("n"), "project takes a list of names or positions, not str"),
        (lambda: batch.project([1.5]), "name or position, not float"),
        (lambda: compute.concat([batch, batch["n"]]), "all be cuarrow's arrays, or all be its batches"),
        (lambda: compute.select(batch, {1: 1}), "names of a batch's columns must be strings"),
        (lambda: cuarrow.record_batch({1: batch["n"]}), "names of a batch's columns must be strings"),
        (lambda: cuarrow.WritableArray("int8", "3"), "a shape is a number of rows"),
        (lambda: cuarrow.WritableArray("int8", (2, -1)), "a shape cannot have -1"),
        (lambda: cuarrow.Array.from_buffers("int8", 1, "ab"), "buffers takes a list, not str"),
        (lambda: cuarrow.listen(path, admit_users="root"), "a list of numeric IDs, not str"),
        (lambda: cuarrow.Server(path, share_memory_with="root"), "a list of numeric IDs, not str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
