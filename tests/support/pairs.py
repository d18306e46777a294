"""A placed model beside its oracle."""

import copy

import hookparallel as hp
from tests.support.models import place
from tests.support.rig import A, B, assert_same


class Pair:
    """A placed model and a plain copy, called alike."""

    def __init__(self, model, mode="batch", prepare=lambda model: None, **options):
        self.model, self.plain = model, copy.deepcopy(model).to(A)
        self.each(prepare)
        self.installation = (
            place(mode, model, **options) if isinstance(mode, str) else hp.install(model, mode, **options)
        )

    def each(self, edit):
        edit(self.model), edit(self.plain)

    def is_split_and_right(self, *args, tolerance=1e-4, **kwargs):
        assert_same(self.model(*args, **kwargs), self.plain(*args, **kwargs), exact=False, tolerance=tolerance)
        return self.installation.report()["devices"].get(B, {}).get("share", 0) > 0
