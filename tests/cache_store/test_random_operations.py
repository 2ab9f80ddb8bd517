"""Random operations on two caches, checked against a model made of dicts and sets."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from cache_store import Damaged, Store
from cache_store.archive import export_archive, import_archives
from cache_store.prune import prune, remove
from cache_store.pull import pull
from cache_store.push import push
from tests.support.stores import object_name, objects_in, publish, set_last_use, sha

SIDES = st.sampled_from([0, 1])
NAMES = st.sampled_from("abc")
PARTS = st.sampled_from("wxyz")


class Model:
    def __init__(self):
        self.bundles = {}  # name -> parts
        self.objects = set()
        self.damaged = set()

    def is_whole(self, name):
        return name in self.bundles and not self.bundles[name] & self.damaged

    def add(self, name, parts):
        self.objects |= parts
        self.damaged -= parts
        if not self.is_whole(name):
            self.bundles[name] = parts

    def drop_unneeded(self, parts):
        self.objects -= parts - set().union(*self.bundles.values())
        self.damaged &= self.objects


class TwoCaches(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.sides = [(Store(self.folder / name), Model()) for name in ("left", "right")]
        for store, model in self.sides:
            publish(store, "a", "w")
            model.add("a", frozenset("w"))

    def teardown(self):
        shutil.rmtree(self.folder)

    def pick(self, data, items):
        return data.draw(st.sampled_from(sorted(items))) if items else None

    @rule(side=SIDES, name=NAMES, parts=st.frozensets(PARTS, max_size=3))
    def build(self, side, name, parts):
        store, model = self.sides[side]
        publish(store, name, sorted(parts))
        model.add(name, parts)

    @rule(side=SIDES, data=st.data())
    def damage(self, side, data):
        store, model = self.sides[side]
        if part := self.pick(data, model.objects):
            (store.root / object_name(part)).write_text("damaged")
            model.damaged.add(part)

    @rule(side=SIDES, data=st.data(), by_age=st.booleans())
    def evict(self, side, data, by_age):
        store, model = self.sides[side]
        if name := self.pick(data, model.bundles):
            parts = model.bundles.pop(name)
            if by_age:
                set_last_use(store, sha(name), 0)
                prune(store, older_than=3600)
            else:
                remove(store, [sha(name)])
            model.drop_unneeded(set(model.objects) if by_age else parts)

    @rule(side=SIDES, data=st.data(), way=st.sampled_from(["archive", "push", "pull"]))
    def ship(self, side, data, way):
        (source, sent), (target, received) = self.sides[side], self.sides[1 - side]
        if not (name := self.pick(data, sent.bundles)):
            return
        key, archive = sha(name), self.folder / "bundle.tar"
        if not sent.is_whole(name):
            with pytest.raises(Damaged):
                export_archive(source, [key], archive)
            return
        if way == "archive":
            export_archive(source, [key], archive)
            import_archives(target, [archive])
        elif way == "push":
            push(source, str(target.root), [key])
        else:
            pull(target, str(source.root), choose=lambda bundles: [b for b in bundles if b.key == key])
        if not received.is_whole(name):
            received.add(name, sent.bundles[name])

    @invariant()
    def caches_match_the_model(self):
        for store, model in self.sides:
            assert store.keys() == sorted(map(sha, model.bundles))
            assert objects_in(store) == set(map(object_name, model.objects))
            for name, parts in model.bundles.items():
                listed = {file for file in store.read(sha(name)).files if file.startswith("objects/")}
                assert listed == set(map(object_name, parts))
                damaged = {problem.path for problem in store.verify(sha(name))}
                assert damaged == {store.root / object_name(part) for part in parts & model.damaged}


def test_random_operations_match_the_model(tmp_path):
    budget = settings(
        max_examples=40,
        stateful_step_count=25,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(lambda: TwoCaches(tmp_path)), settings=budget)
