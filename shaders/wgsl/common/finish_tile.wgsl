    // Writes a lane's register tile.
    #for streams in part.streams | batch(part.matrices | length)
    if first_row + {{ loop.index0 }}u * LANES + lane < {{ part.rows }}u {
        #for t in range(tokens)
        if first_token + {{ t }}u < this_step.tokens {
            finish_{{ part_index }}(first_token + {{ t }}u, row_{{ streams[0].id }}, array(
                #for stream in streams
                sums[{{ t }}][{{ stream.id }}],
                #endfor
            ));
        }
        #endfor
    }
    #endfor
