@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    #for part in parts
    {{ "else" if not loop.first }} if group.y < {{ part.end_group }}u {
        part_{{ loop.index0 }}(group.y - {{ part.first_group }}u, group.x * TOKENS, lane);
    }
    #endfor
}
