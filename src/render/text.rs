//! Small pieces of text.

use std::time::{Duration, UNIX_EPOCH};

use comfy_table::{Table, presets::NOTHING};

const MAX_RANGES: usize = 12;

/// `text` with control characters spelt out, so that it cannot drive a terminal.
pub fn plain(text: &str) -> String {
    let is_direction = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if c.is_control() || is_direction(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// Ascending shards as ranges, such as `4, 8-9`.
pub fn all_ranges(shards: &[u32]) -> Vec<String> {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    shards.chunk_by(|a, b| a + 1 == *b).map(range).collect()
}

/// The first few of [`all_ranges`].
pub fn ranges(shards: &[u32]) -> String {
    match &all_ranges(shards)[..] {
        [] => "-".to_owned(),
        all if all.len() <= MAX_RANGES => all.join(", "),
        all => format!("{} and {} more ranges", all[..MAX_RANGES].join(", "), all.len() - MAX_RANGES),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn or_dash(name: Option<&impl ToString>) -> String {
    name.map_or_else(|| "-".to_owned(), ToString::to_string)
}

pub fn duration(millis: u64) -> String {
    let rounded = if millis < 10_000 { millis } else { millis / 1000 * 1000 };
    humantime::format_duration(Duration::from_millis(rounded)).to_string()
}

pub fn time(unix_millis: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_millis)).to_string()
}

/// Aligned columns. A column with nothing in it is left out.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(used.iter().map(|&column| header[column]).collect::<Vec<_>>());
    table.add_rows(rows.iter().map(|row| used.iter().map(|&column| plain(&row[column])).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_print_as_ranges() {
        assert_eq!(ranges(&[4, 8, 9, 11, 12, 13]), "4, 8-9, 11-13");
        assert!(ranges(&(0..100).step_by(2).collect::<Vec<_>>()).ends_with("22 and 38 more ranges"));
    }

    #[test]
    fn escape_sequences_stay_text() {
        assert_eq!(plain("é\x1b[2J\n"), "é\\u{1b}[2J\\n");
    }
}
