pub fn decode_f32(bytes: &[u8; 4], value: &mut [f32; 1]) {
    value[0] = f32::from_le_bytes(*bytes);
}

pub fn decode_f16(bytes: &[u8; 2], value: &mut [f32; 1]) {
    value[0] = super::half_at(bytes, 0);
}
