//! Carrying through the C interface the metadata for which arrow-rs's fields have no place: pairs that are not UTF-8,
//! and the metadata of a dictionary's values, such as their extension type. An import moves it under this library's own
//! keys, and an export restores it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::{mem, ptr, slice};

use arrow_schema::ffi::FFI_ArrowSchema;
use cuarrow_memory::Result;

use crate::error::{invalid_data, non_negative};
use crate::layout::check_depth;
use crate::metadata::{VALUES_PREFIX, escaped, restored};

/// C's `ArrowSchema`. arrow-rs's `FFI_ArrowSchema` has the same layout, but gives and takes metadata only as text.
#[repr(C)]
struct RawSchema {
    format: *const c_char,
    name: *const c_char,
    metadata: *const u8,
    flags: i64,
    n_children: i64,
    children: *mut *mut FFI_ArrowSchema,
    dictionary: *mut FFI_ArrowSchema,
    release: Option<unsafe extern "C" fn(*mut RawSchema)>,
    private_data: *mut c_void,
}

/// A copy of a schema, whose metadata can be changed.
pub(super) struct SchemaTree {
    format: CString,
    name: CString,
    flags: i64,
    metadata: Vec<(Vec<u8>, Vec<u8>)>,
    children: Vec<SchemaTree>,
    dictionary: Option<Box<SchemaTree>>,
}

impl SchemaTree {
    /// Copies a live schema, whose root is at `depth`.
    pub(super) fn of(schema: &FFI_ArrowSchema, depth: usize) -> Result<Self> {
        check_depth(depth)?;
        // SAFETY: both are C's `ArrowSchema`.
        let node = unsafe { &*ptr::from_ref(schema).cast::<RawSchema>() };
        let count = non_negative(node.n_children, "the schema's number of children")?;
        let missing = || invalid_data("the schema lacks a child or a format");
        if node.format.is_null() || count > 0 && node.children.is_null() {
            return Err(missing());
        }
        // SAFETY: in a live schema, each pointer that is read here is null, or points to what the specification says.
        unsafe {
            let text = |text: *const c_char| match if text.is_null() { c"" } else { CStr::from_ptr(text) } {
                text if text.to_str().is_ok() => Ok(text.to_owned()),
                text => Err(invalid_data(format!(
                    "the schema has the name or format {text:?}, which is not UTF-8"
                ))),
            };
            let child =
                |index| Self::of((*node.children.add(index)).as_ref().ok_or_else(missing)?, depth + 1);
            let format = text(node.format)?;
            check_child_count(&format, count)?;
            Ok(Self {
                format,
                name: text(node.name)?,
                flags: node.flags,
                metadata: read_pairs(node.metadata)?,
                children: (0..count).map(child).collect::<Result<_>>()?,
                dictionary: node
                    .dictionary
                    .as_ref()
                    .map(|values| Self::of(values, depth + 1).map(Box::new))
                    .transpose()?,
            })
        }
    }

    /// Moves the metadata that arrow-rs would refuse or lose under this library's own keys.
    pub(super) fn escape(&mut self) {
        for (key, value) in &mut self.metadata {
            if let Some(text) = escaped(key, value) {
                (*key, *value) = text;
            }
        }
        self.children.iter_mut().for_each(Self::escape);
        if let Some(values) = &mut self.dictionary {
            values.escape();
            self.metadata.extend(
                values
                    .metadata
                    .drain(..)
                    .map(|(key, value)| ([VALUES_PREFIX.as_bytes(), &key].concat(), value)),
            );
        }
    }

    /// Undoes [`Self::escape`].
    pub(super) fn restore(&mut self) {
        if let Some(values) = &mut self.dictionary {
            let values_pairs =
                self.metadata.extract_if(.., |(key, _)| key.starts_with(VALUES_PREFIX.as_bytes()));
            values
                .metadata
                .extend(values_pairs.map(|(key, value)| (key[VALUES_PREFIX.len()..].to_vec(), value)));
            values.restore();
        }
        self.children.iter_mut().for_each(Self::restore);
        for (key, value) in &mut self.metadata {
            if let Some(raw) = restored(key, value) {
                (*key, *value) = raw;
            }
        }
    }

    pub(super) fn into_schema(self) -> Result<FFI_ArrowSchema> {
        let Self { format, name, flags, metadata, children, dictionary } = self;
        let (count, has_dictionary) = (children.len(), dictionary.is_some());
        let children = children.into_iter().chain(dictionary.map(|values| *values)).map(Self::into_schema);
        let (children, metadata) = (children.collect::<Result<_>>()?, write_pairs(&metadata)?);
        let mut private = PrivateData { format, name, metadata, children, pointers: Vec::new() };
        let first = private.children.as_mut_ptr();
        private.pointers = (0..count).map(|index| first.wrapping_add(index)).collect();
        let node = RawSchema {
            format: ptr::null(),
            name: ptr::null(),
            metadata: if private.metadata.is_empty() { ptr::null() } else { private.metadata.as_ptr() },
            flags,
            n_children: count as i64,
            children: if count == 0 { ptr::null_mut() } else { private.pointers.as_mut_ptr() },
            dictionary: if has_dictionary { first.wrapping_add(count) } else { ptr::null_mut() },
            release: Some(release),
            private_data: ptr::null_mut(),
        };
        let private = Box::into_raw(Box::new(private));
        // SAFETY: `private` is live until the node is released. Both are C's `ArrowSchema`, and own it in the same way.
        Ok(unsafe {
            let (format, name) = ((*private).format.as_ptr(), (*private).name.as_ptr());
            mem::transmute::<RawSchema, FFI_ArrowSchema>(RawSchema {
                format,
                name,
                private_data: private.cast(),
                ..node
            })
        })
    }
}

/// arrow-rs panics if a type has fewer children than its format needs.
fn check_child_count(format: &CStr, count: usize) -> Result<()> {
    let needed = match format.to_bytes() {
        b"+l" | b"+L" | b"+vl" | b"+vL" | b"+m" | [b'+', b'w', b':', ..] => 1,
        b"+r" => 2,
        _ => 0,
    };
    if count >= needed {
        return Ok(());
    }
    Err(invalid_data(format!(
        "the schema lacks a child: the format {format:?} needs {needed}, and has {count}"
    )))
}

/// The private data of one exported `ArrowSchema`, which owns all that the struct points to.
struct PrivateData {
    format: CString,
    name: CString,
    metadata: Vec<u8>,
    /// A dictionary's values come last.
    children: Vec<FFI_ArrowSchema>,
    pointers: Vec<*mut FFI_ArrowSchema>,
}

unsafe extern "C" fn release(node: *mut RawSchema) {
    // SAFETY: the consumer calls this once, on a node from `into_schema`. Children that were not moved out are released as
    // they drop.
    unsafe {
        (*node).release = None;
        drop(Box::from_raw((*node).private_data.cast::<PrivateData>()));
    }
}

/// # Safety
///
/// `at` is null, or points to the interface's metadata: a count of pairs, and then each key and each value after its
/// length.
unsafe fn read_pairs(mut at: *const u8) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    if at.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let number = |at: *const u8| {
            non_negative(at.cast::<i32>().read_unaligned().into(), "a size in the schema's metadata")
        };
        let count = number(at)?;
        at = at.add(4);
        let mut text = || {
            let text = slice::from_raw_parts(at.add(4), number(at)?);
            at = at.add(4 + text.len());
            Result::Ok(text.to_vec())
        };
        (0..count).map(|_| Ok((text()?, text()?))).collect()
    }
}

/// Encodes metadata as the interface has it. With no pairs, there are no bytes.
fn write_pairs(pairs: &[(Vec<u8>, Vec<u8>)]) -> Result<Vec<u8>> {
    let number = |len| {
        i32::try_from(len)
            .map(i32::to_ne_bytes)
            .map_err(|_| invalid_data("an item of metadata has over 2 GiB"))
    };
    let mut bytes = if pairs.is_empty() { Vec::new() } else { number(pairs.len())?.into() };
    for text in pairs.iter().flat_map(|(key, value)| [key, value]) {
        bytes.extend(number(text.len())?);
        bytes.extend(text);
    }
    Ok(bytes)
}
