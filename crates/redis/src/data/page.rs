//! A page of a tree, read and edited in the form that it is stored in.
//!
//! An encoded `Page` is its encoded items, one after another. So finding an item copies nothing, and changing one leaves
//! the bytes of the others as they are.

use std::iter;

use bytes::Bytes;
use prost::Message;

use crate::pb::Item;

/// The tag of `Page.items`, and those of an `Item`'s fields.
const ITEM: u8 = 0x0a;
const KEY: u8 = 0x0a;
const VALUE: u8 = 0x12;
const PAGE: u8 = 0x18;
const LEN: u8 = 0x20;

/// An [`Item`] within a page. Most are only passed over, so a field is decoded when it is asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot<'a> {
    /// In the order of their tags.
    fields: &'a [u8],
    /// The part of the page that it takes.
    pub encoded: &'a [u8],
}

impl<'a> Slot<'a> {
    pub fn key(mut self) -> &'a [u8] {
        text(KEY, &mut self.fields)
    }

    pub fn value(self) -> &'a [u8] {
        self.after_key().0
    }

    /// In an inner page: the child's number, and how many items of leaves it stands for.
    #[inline(always)]
    pub fn child(self) -> (u64, u64) {
        self.after_key().1
    }

    #[inline(always)]
    fn after_key(mut self) -> (&'a [u8], (u64, u64)) {
        let fields = &mut self.fields;
        text(KEY, fields);
        let rest = (text(VALUE, fields), (number(PAGE, fields), number(LEN, fields)));
        assert!(fields.is_empty(), "an item has an unknown field");
        rest
    }

    /// How many items of leaves it stands for, in a page at `height`.
    pub fn len(self, height: u32) -> u64 {
        if height == 0 { 1 } else { self.child().1 }
    }

    pub fn bytes(self) -> usize {
        self.key().len() + self.value().len()
    }

    /// `page` is the one that it is in.
    pub fn to_item(self, page: &Bytes) -> Item {
        Item::new(page.slice_ref(self.key()), page.slice_ref(self.value()))
    }
}

/// Takes the next field if it has `tag`. One that is left out is zero.
#[inline(always)]
fn number(tag: u8, input: &mut &[u8]) -> u64 {
    let Some(mut rest) = input.strip_prefix(&[tag]) else { return 0 };
    let (mut number, mut shift) = (0, 0);
    loop {
        let digit = *rest.split_off_first().expect("a page ends within a number");
        number |= u64::from(digit & 0x7f) << shift;
        if digit < 0x80 {
            *input = rest;
            return number;
        }
        shift += 7;
    }
}

#[inline(always)]
fn text<'a>(tag: u8, input: &mut &'a [u8]) -> &'a [u8] {
    let length = number(tag, input) as usize;
    let (text, rest) = input.split_at(length);
    *input = rest;
    text
}

/// Panics on bytes that are no page, which fails the command. The tables have checksums, so only a bug can cause that.
pub(super) fn slots(mut page: &[u8]) -> impl Iterator<Item = Slot<'_>> + Clone {
    iter::from_fn(move || {
        let start = page;
        assert_eq!(*page.first()?, ITEM);
        let fields = text(ITEM, &mut page);
        Some(Slot { fields, encoded: &start[..start.len() - page.len()] })
    })
}

pub(super) fn append(page: &mut Vec<u8>, item: &Item) {
    page.push(ITEM);
    item.encode_length_delimited(page).expect("a vector grows");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pb::Page;

    #[test]
    fn a_page_is_what_its_message_encodes_to() {
        let inner = Item { page: 1 << 40, len: 300, ..Item::new("k", "") };
        let items = vec![Item::new("", ""), Item::new(vec![7; 200], vec![8; 20_000]), inner];
        let mut page = Vec::new();
        items.iter().for_each(|item| append(&mut page, item));
        assert_eq!(page, Page { items: items.clone() }.encode_to_vec());
        assert!(
            slots(&page)
                .map(|slot| (slot.key(), slot.value()))
                .eq(items.iter().map(|it| (&*it.key, &*it.value)))
        );
        assert_eq!(slots(&page).last().map(Slot::child), Some((1 << 40, 300)));
    }

    #[test]
    #[should_panic = "unknown field"]
    fn an_unknown_field_is_not_passed_over() {
        slots(&[ITEM, 5, KEY, 1, b'k', 0x28, 1]).for_each(|slot| _ = slot.value());
    }
}
