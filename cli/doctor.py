"""`chroma doctor` and `wild3r doctor`."""

from . import console, options


def doctor(as_json: options.Json = False) -> None:
    """Show which device and which kernels are in use, and why."""
    from ..pipelines import diagnose

    found = diagnose()
    if as_json:
        console.print_json(found)
        return
    rows = {
        "chroma3d": f"{found.version}, {found.system}",
        "Resources": f"{found.cores} cores, {found.memory_bytes / 2**30:.1f} GiB of memory",
        "Device": f"{found.device.value}: {found.device.reason}",
        "CPU kernels": f"{found.cpu_kernels.value}: {found.cpu_kernels.reason}",
        "CUDA kernels": f"{found.cuda_kernels.value}: {found.cuda_kernels.reason}",
        "Rasterizer": f"{found.rasterizer.value}: {found.rasterizer.reason}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in found.libraries.items()),
    }
    for label, text in rows.items():
        console.line(f"{label:14}{text}")
    if found.device.value == "cuda":
        console.line("harmonize and apply use the GPU only with --device cuda, as the codecs set their pace.")
