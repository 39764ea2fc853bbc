// The heads of an attention layer.

const HEAD_SIZE = {{ head_size }}u;
const HEAD_QUADS = HEAD_SIZE / 4u;
// This many query heads share each key-value head.
const GROUP = {{ group }}u;
const HEADS = {{ kv_heads }}u * GROUP;
