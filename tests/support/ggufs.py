"""Write changed copies of GGUF files, with the gguf library."""

import os
import subprocess
import sys

import gguf
import pytest
from gguf import GGUFValueType


def rewrite(source, target, metadata=None, keep=lambda name: True, convert=None, extra=()):
    """`convert` gives a new type for a tensor's name, or None; `extra` holds more (name, array) pairs."""
    reader, metadata = gguf.GGUFReader(source), metadata or {}
    writer = gguf.GGUFWriter(
        target, metadata.get("general.architecture", reader.fields["general.architecture"].contents())
    )
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, metadata.get(key, field.contents()), *field.types[:2])
    for key in metadata.keys() - reader.fields.keys():
        writer.add_key_value(key, metadata[key], GGUFValueType.get_type(metadata[key]))
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if convert and (wanted := convert(tensor.name)):
            data, kind = gguf.quantize(gguf.dequantize(data, kind), wanted), wanted
        if keep(tensor.name):
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
    for name, data in extra:
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def converted(folder, target, *, sees=False):
    """By llama.cpp's own converter, with an mmproj beside it. It knows no checksum of the toy's tokenizer."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs llama.cpp's source folder in LLAMA_CPP_SOURCE")
    pytest.importorskip("sentencepiece", reason="llama.cpp's converter needs sentencepiece")
    source = os.environ["LLAMA_CPP_SOURCE"]
    runs = [["--outfile", str(target)], ["--outfile", str(target.with_name(f"mmproj-{target.name}")), "--mmproj"]]
    code = f"""
import sys, conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen35"
for flags in {runs[: 1 + sees]}:
    sys.argv[1:] = [{str(folder)!r}, "--outtype", "f32", *flags]
    convert_hf_to_gguf.main()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([source, f"{source}/gguf-py"])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return target
