//! Redis's glob patterns: `*`, `?`, `[a-c]`, `[^a]` and `\`. They match bytes, and no pattern is an error.

/// Only the last `*` is ever retried, so the time is at most the product of the two lengths.
pub fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // Redis matches an empty text only with an empty pattern.
    if text.is_empty() {
        return pattern.is_empty();
    }
    let mut retry: Option<(&[u8], &[u8])> = None;
    while let Some((&byte, rest)) = text.split_first() {
        if let [b'*', after @ ..] = pattern {
            pattern = after;
            retry = Some((after, rest));
        } else if let Some(after) = step(pattern, byte) {
            pattern = after;
            text = rest;
        } else if let Some((after, later)) = retry {
            pattern = after;
            text = later;
            retry = later.get(1..).map(|rest| (after, rest));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// The rest of the pattern, if its first element matches `byte`.
fn step(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (negated, mut set) = match pattern {
        [b'[', b'^', set @ ..] => (true, set),
        [b'[', set @ ..] => (false, set),
        [b'?', rest @ ..] => return Some(rest),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => return (*literal == byte).then_some(rest),
        [] => return None,
    };
    let mut found = false;
    loop {
        let (low, high, rest) = match set {
            [] => return (found != negated).then_some(set),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [b']', rest @ ..] => return (found != negated).then_some(rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        found = found || (*low..=*high).contains(&byte);
        set = rest;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns() {
        let cases = [
            ("h?llo", "hello", true),
            ("h*o*", "hello", true),
            ("*l", "hello", false),
            ("h[^a-d]l[kl]\\o", "hello", true),
            ("h[a-d]llo", "hello", false),
            ("a*a*a*a*a*a*a*a*a*a*b", &"a".repeat(200), false),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(super::matches(pattern.as_bytes(), text.as_bytes()), expected, "{pattern}");
        }
    }
}
