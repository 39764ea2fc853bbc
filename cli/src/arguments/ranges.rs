//! llama-bench's ranges: `FIRST-LAST`, `FIRST-LAST+STEP` and `FIRST-LAST*FACTOR`.

const MAX_VALUES: usize = 1000;

/// A list with commas, in which each range is written out.
pub fn expand(list: &str) -> Result<String, String> {
    let items = list.split(',').map(|item| match parse(item) {
        None => Ok(item.to_owned()),
        Some((first, last, next)) => {
            let all = std::iter::successors(Some(first), |&value| next(value)).take_while(|&value| value <= last);
            let values = Vec::from_iter(all.take(MAX_VALUES + 1).map(|value| value.to_string()));
            match values.len() {
                1..=MAX_VALUES => Ok(values.join(",")),
                _ => Err(format!("the range {item} must rise, and have at most {MAX_VALUES} values")),
            }
        }
    });
    Ok(items.collect::<Result<Vec<_>, _>>()?.join(","))
}

fn parse(item: &str) -> Option<(u32, u32, impl Fn(u32) -> Option<u32>)> {
    let (first, rest) = item.split_once('-')?;
    let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
    let (step, multiplies) = (step.parse().ok()?, rest.contains('*'));
    let next = move |value: u32| if multiplies { value.checked_mul(step) } else { value.checked_add(step) };
    Some((first.parse().ok()?, last.parse().ok()?, next))
}
