from frameworks.launch import python

LOADED = """
import sys, time
started = time.process_time()
import feedline
print(time.process_time() - started)
{}
frameworks = {{"accelerate", "jax", "lightning", "ray", "torch", "transformers"}}
print(*sorted(frameworks & sys.modules.keys()))
"""


def test_feedline_is_quick_to_import_and_loads_no_framework_even_to_read():
    reading = "list(feedline.Dataset.range(4).batch(2).distribute('inline'))"
    seconds, *frameworks = python("-c", LOADED.format(reading)).stdout.split()
    assert float(seconds) < 0.3 and not frameworks


def test_the_lightning_adapter_leaves_the_choice_of_package_to_the_user():
    assert python("-c", LOADED.format("import feedline.lightning")).stdout.split()[1:] == ["torch"]
