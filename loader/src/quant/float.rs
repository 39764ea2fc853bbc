use super::fields::half_at;

pub fn decode_f32(bytes: &[u8; 4], value: &mut [f32; 1]) {
    value[0] = f32::from_le_bytes(*bytes);
}

pub fn decode_f16(bytes: &[u8; 2], value: &mut [f32; 1]) {
    value[0] = half_at(bytes, 0);
}

pub fn decode_bf16(bytes: &[u8; 2], value: &mut [f32; 1]) {
    value[0] = f32::from_le_bytes([0, 0, bytes[0], bytes[1]]);
}
