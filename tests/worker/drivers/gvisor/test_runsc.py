from rewarm_worker.drivers.gvisor import runsc


def test_a_runsc_that_knows_its_cpu_features_is_believed(tmp_path):
    # A script, since no build with `cpu-features` can be had from Debian.
    script = tmp_path / "runsc"
    script.write_text(
        '#!/bin/sh\n[ "$1" = cpu-features ] && echo clfushopt,avx || echo runsc version 1\n'
    )
    script.chmod(0o755)
    assert runsc.probe(script).cpu_features == {"avx", "clfushopt"}
