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

/// An [`Item`] within a page.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub page: u64,
    /// How many items of leaves it stands for.
    pub len: u64,
    /// The part of the page that it takes.
    pub encoded: &'a [u8],
}

impl Slot<'_> {
    pub fn bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }

    /// `page` is the one that it is in.
    pub fn to_item(self, page: &Bytes) -> Item {
        Item::new(page.slice_ref(self.key), page.slice_ref(self.value))
    }
}

fn number(input: &mut &[u8]) -> u64 {
    let length = input.iter().take_while(|&&byte| byte >= 0x80).count() + 1;
    let (digits, rest) = input.split_at(length);
    *input = rest;
    digits.iter().rfold(0, |number, digit| number << 7 | u64::from(digit & 0x7f))
}

fn text<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = number(input) as usize;
    let (text, rest) = input.split_at(length);
    *input = rest;
    text
}

/// Panics on bytes that are no page, which fails the command. The tables have checksums, so only a bug can cause that.
pub(super) fn slots(mut page: &[u8]) -> impl Iterator<Item = Slot<'_>> + Clone {
    iter::from_fn(move || {
        let start = page;
        assert_eq!(*page.split_off_first()?, ITEM);
        let mut fields = text(&mut page);
        let mut slot = Slot { len: 1, encoded: &start[..start.len() - page.len()], ..Slot::default() };
        while let Some(&tag) = fields.split_off_first() {
            match tag {
                KEY => slot.key = text(&mut fields),
                VALUE => slot.value = text(&mut fields),
                PAGE => slot.page = number(&mut fields),
                LEN => slot.len = number(&mut fields),
                _ => panic!("a page has an unknown field"),
            }
        }
        Some(slot)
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
        let read = slots(&page).map(|slot| (slot.key, slot.value, slot.page, slot.len));
        assert!(read.eq(items.iter().map(|it| (&it.key[..], &it.value[..], it.page, it.len.max(1)))));
    }
}
