//! Rows of text as a table, for a terminal or in Markdown.

use unicode_width::UnicodeWidthStr;

use crate::text::harmless;

pub type Row = Vec<String>;

/// Columns with spaces between them. All rows have as many cells.
pub fn aligned(rows: &[Row]) -> String {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| one_line(cell)))));
    let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width())));
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// The first row is the heading.
pub fn markdown(rows: &[Row]) -> String {
    let line = |row: &Row| format!("| {} |\n", Vec::from_iter(row.iter().map(|cell| escaped(cell))).join(" | "));
    let rule = "|---".repeat(rows[0].len()) + "|\n";
    [line(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(line)).collect()
}

/// Names come from files and drivers, and must stay text.
pub fn escaped(text: &str) -> String {
    let escape = |character| match character {
        '\\' | '|' | '<' | '[' | '`' | '*' | '&' | '~' => format!("\\{character}"),
        _ => String::from(character),
    };
    one_line(text).chars().map(escape).collect()
}

pub fn one_line(text: &str) -> String {
    harmless(text).replace('\n', "\\n").replace('\t', "\\t")
}

pub fn row<Cell: ToString>(cells: impl IntoIterator<Item = Cell>) -> Row {
    cells.into_iter().map(|cell| cell.to_string()).collect()
}

/// Pads the cells of a `column` of numbers on their left.
pub fn align_right(rows: &mut [Row], column: usize) {
    let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter_mut().for_each(|row| row[column] = format!("{:>width$}", row[column]));
}
