"""Writes a GGUF file again with the gguf package, with changes."""

from gguf import GGUFReader, GGUFValueType, GGUFWriter


def rewrite(source, file, keys=None, tensors=None, **options):
    """`tensors` holds arrays, or pairs of blocks and their type. None removes a key or a tensor."""
    reader, keys, tensors = GGUFReader(source), dict(keys or {}), tensors or {}
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = GGUFWriter(file, architecture, **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*keys, "general.architecture"):
            item = field.types[1] if len(field.types) > 1 else None
            if field.contents() != []:
                writer.add_key_value(key, field.contents(), field.types[0], item)
            else:  # the package writes no empty list, and only a byte tokenizer's merges are one
                keys.setdefault("tokenizer.ggml.model", "none")
    for key, value in keys.items():
        for part in writer.kv_data:
            part.pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | tensors).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
