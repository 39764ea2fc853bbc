//! Does what `wasm-bindgen --target web --out-dir pkg MODULE` does. That tool must be of exactly the version that the
//! module was built with, which this way Cargo.lock sees to.

fn main() -> anyhow::Result<()> {
    let module = anyhow::Context::context(std::env::args().nth(1), "usage: bind MODULE.wasm")?;
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(module)
        .web(true)?
        .omit_default_module_path(false)
        .generate("pkg")
}
