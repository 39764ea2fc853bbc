// The heads of an attention layer.

const HEAD_SIZE = {{ head_size }}u;
const HEAD_QUADS = HEAD_SIZE / 4u;
// A key and a query are as large as a value, but for the further dimensions that rotate in latent attention.
const KEY_SIZE = {{ key_size }}u;
const KEY_QUADS = KEY_SIZE / 4u;
// This many query heads share each key-value head.
const GROUP = {{ group }}u;
const HEADS = {{ kv_heads }}u * GROUP;
