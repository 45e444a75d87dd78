"""Launches each kernel once at tiny sizes, for compute-sanitizer to watch."""

from outrider.selftest.cases import cases
from outrider.selftest.command import choose_kernels
from outrider.selftest.device import open_for_checks, tiny_scale
from outrider.selftest.inputs import Inputs


def main() -> None:
    choice, _ = choose_kernels(["--kernel-backend", "triton", "--cpu-threads", "1"])
    kernels, scale = open_for_checks(choice), tiny_scale()
    for case in cases(scale):
        print(case.kernel, case.label, flush=True)
        for output in case.prepare(Inputs(kernels, choice.dtype, scale)).run():
            output.cpu()  # Waits for it, so that a report follows its case's name.


if __name__ == "__main__":
    main()
