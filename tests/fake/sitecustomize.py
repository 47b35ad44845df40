"""Every Python process with this folder on PYTHONPATH gets the fake driver when it first imports the real one."""

import importlib.machinery
import sys


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "cuda.bindings.driver":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_then_fake(module):
            execute(module)
            from fake_driver import FakeDriver

            FakeDriver(module).install(setattr)

        spec.loader.exec_module = execute_then_fake
        return spec


sys.meta_path.insert(0, Finder)
