// Prints a drafter's logits from llama.cpp 0.7.0, a line for each step. `record_drafters.py` runs it.
//
//     g++ record_drafters.cpp -lllama -lggml -o draft-logits
//     draft-logits MODEL DRAFTER STEPS TOKEN...
//
// The target reads all but the last STEPS tokens. Each of those is then the input of one draft step.

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

// libllama exports these, but does not install their header.
void llama_set_embeddings_nextn(llama_context *context, bool enabled, bool outputs_only);
float *llama_get_embeddings_nextn_ith(llama_context *context, int32_t index);
llama_context *llama_get_ctx_other(llama_context *context);

static void require(bool succeeded, const char *what) {
    if (!succeeded) {
        fprintf(stderr, "error: could not %s\n", what);
        exit(1);
    }
}

// A context on the CPU with its cache in f32. It drafts for `target`, if there is one.
static llama_context *load(const char *path, llama_context *target) {
    ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params loading = llama_model_default_params();
    loading.devices = no_devices;
    loading.load_mtp = target != nullptr;
    llama_model *model = llama_model_load_from_file(path, loading);
    require(model, "load a file");
    llama_context_params options = llama_context_default_params();
    options.n_ctx = 256;
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.ctx_type = target ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
    options.ctx_other = target;
    llama_context *context = llama_init_from_model(model, options);
    require(context, "make a context");
    llama_set_embeddings_nextn(context, true, target != nullptr);
    return context;
}

// Decodes one token, with a state if the context is a drafter's, and returns the state that results.
static std::vector<float> decode(llama_context *context, llama_token token, llama_pos position,
                                 const std::vector<float> &state) {
    llama_batch_ext *batch = llama_batch_ext_init(context);
    const llama_pos positions[] = {position, position, position, 0};
    const int32_t index = llama_batch_ext_add_token(batch, 0, token);
    require(llama_batch_ext_set_pos(batch, index, positions), "set a position");
    const llama_embd row = {state.data(), 1, state.size()};
    require(state.empty() || llama_batch_ext_set_embd_state(batch, index, row), "set a state");
    llama_batch_ext_set_output_logits(batch, index, true);
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "decode");
    llama_batch_ext_free(batch);
    const float *next = llama_get_embeddings_nextn_ith(context, index);
    return {next, next + llama_model_n_embd_out(llama_get_model(context))};
}

int main(int count, char **arguments) {
    require(count > 4, "find MODEL DRAFTER STEPS TOKEN...");
    ggml_backend_load_all();
    llama_context *target = load(arguments[1], nullptr), *drafter = load(arguments[2], target);
    const llama_model *model = llama_get_model(target);
    const bool shares_cache = llama_get_ctx_other(drafter) == target;
    char **tokens = arguments + 4;
    const int steps = atoi(arguments[3]), read = count - 4 - steps;

    std::vector<float> state(llama_model_n_embd_out(model));
    for (int position = 0; position < read; position++) {
        if (!shares_cache) decode(drafter, atoi(tokens[position]), position, state);
        state = decode(target, atoi(tokens[position]), position, {});
    }
    for (int step = 0; step < steps; step++) {
        state = decode(drafter, atoi(tokens[read + step]), shares_cache ? read : read + step, state);
        const float *logits = llama_get_logits_ith(drafter, 0);
        for (int id = 0; id < llama_vocab_n_tokens(llama_model_get_vocab(model)); id++) printf("%.9g ", logits[id]);
        printf("\n");
    }
}
