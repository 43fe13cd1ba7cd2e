//! Times as people write and read them. Everywhere else they are Unix milliseconds.

use chrono::{DateTime, NaiveDateTime, SecondsFormat};
use shardwright_proto::v1::Span;

/// RFC 3339 with any offset, or a duration and "ago". The error says why `text` is neither.
pub fn parse_time(text: &str, now: u64) -> Result<u64, String> {
    let text = text.trim();
    let lower = text.to_lowercase();
    if let Some(Ok(ago)) = lower.strip_suffix("ago").map(|it| humantime::parse_duration(it.trim())) {
        return Ok(now.saturating_sub(ago.as_millis().try_into().unwrap_or(u64::MAX)));
    }
    match DateTime::parse_from_rfc3339(text) {
        Ok(time) => Ok(time.timestamp_millis().max(0) as u64),
        Err(_) if text.replacen(' ', "T", 1).parse::<NaiveDateTime>().is_ok() => Err(format!(
            "the time {text:?} has no zone; end it with Z for UTC, or with an offset such as +02:00"
        )),
        Err(_) => Err(format!(
            "{text:?} is not a time; write one with its seconds and zone, such as 2026-01-31T03:17:00Z, or \"10m ago\""
        )),
    }
}

pub fn format_time(unix_millis: u64) -> String {
    let time = DateTime::from_timestamp_millis(unix_millis as i64).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub fn format_window(window: &[Span]) -> String {
    let span = |it: &Span| format!("{} to {}", format_time(it.from_ms), format_time(it.to_ms));
    if window.is_empty() {
        return "empty, until its first base is whole".to_owned();
    }
    window.iter().map(span).collect::<Vec<_>>().join(", then a gap, then ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_a_zone_and_may_be_written_loosely() {
        let noon = 1_769_860_800_000;
        for text in [
            "2026-01-31T12:00:00Z",
            " 2026-01-31 14:00:00+02:00\n",
            "2026-01-31t12:00:00.000z",
            "10m ago",
            "10 Minutes  AGO",
        ] {
            assert_eq!(parse_time(text, noon + 600_000), Ok(noon), "{text}");
        }
        assert_eq!(format_time(noon + 1), "2026-01-31T12:00:00.001Z");
        for (text, cause) in
            [("2026-01-31 12:00:00", "no zone"), ("2026-01-31T12:00:00.5", "no zone"), ("10m", "not a time")]
        {
            assert!(parse_time(text, noon).unwrap_err().contains(cause), "{text}");
        }
    }
}
