//! Run GGUF language models on any GPU through wgpu.
