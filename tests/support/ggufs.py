"""Write changed copies of GGUF files, with the gguf library."""

import gguf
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
