//! Splits a command that was typed as a line, with Redis's rules for quotes.

use bytes::Bytes;

/// Gives `None` if a quote is left open.
pub(super) fn split(mut line: &[u8]) -> Option<Vec<Bytes>> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(words);
        }
        let mut word = Vec::new();
        let mut quote = None;
        loop {
            let (byte, used) = match (quote, line) {
                (None, []) => break,
                (None, [space, ..]) if space.is_ascii_whitespace() => break,
                (Some(_), []) => return None,
                (None, [opening @ (b'"' | b'\''), ..]) => {
                    quote = Some(*opening);
                    (None, 1)
                }
                (Some(opening), [closing, ..]) if opening == *closing => {
                    quote = None;
                    (None, 1)
                }
                (Some(b'"'), [b'\\', b'x', high, low, ..]) if hex(*high, *low).is_some() => {
                    (hex(*high, *low), 4)
                }
                (Some(b'"'), [b'\\', escaped, ..]) => (Some(unescape(*escaped)), 2),
                (Some(b'\''), [b'\\', b'\'', ..]) => (Some(b'\''), 2),
                (_, [byte, ..]) => (Some(*byte), 1),
            };
            word.extend(byte);
            line = &line[used..];
        }
        words.push(word.into());
    }
}

fn hex(high: u8, low: u8) -> Option<u8> {
    Some((char::from(high).to_digit(16)? * 16 + char::from(low).to_digit(16)?) as u8)
}

fn unescape(byte: u8) -> u8 {
    match byte {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 8,
        b'a' => 7,
        other => other,
    }
}
