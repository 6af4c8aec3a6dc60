//! A kernel's parameters, declared once for Rust and for C++.

use std::fmt::{Display, Write};

use cuarrow_memory::{Buffer, BufferMut};

use super::launch::Arguments;
use crate::errors::invalid;

/// A type that a field of [`kernel_params!`](crate::kernel_params) can have.
///
/// | in Rust | in C++ |
/// | --- | --- |
/// | a number or a `bool` | the type of that name; `usize` is `i64` |
/// | [`In<T>`](crate::In), [`Out<T>`](crate::Out) | `const T*`, `T*` |
/// | a buffer, or an `Option` of one | `const u8*` |
/// | [`Values`](crate::Values), [`Strings`](crate::Strings), [`Lists`](crate::Lists) | the struct of that name |
/// | another struct of parameters | the struct of that name |
/// | a reference to any of these | the same |
pub trait Param {
    /// The number of 64-bit words that a value takes among a kernel's arguments.
    #[doc(hidden)]
    const WORDS: usize = 1;

    /// Declares the C++ type if it needs a declaration, and returns its name.
    #[doc(hidden)]
    fn declare(declarations: &mut Declarations) -> String;

    /// Appends the value's words to a kernel's arguments.
    #[doc(hidden)]
    fn write(&self, arguments: &mut Arguments);
}

/// A struct from [`kernel_params!`](crate::kernel_params), whatever it borrows.
pub trait Params {
    /// The same struct, borrowing for `'a`.
    type Borrowing<'a>: Param;
}

/// The C++ declarations that come before a [`TypedKernel`](crate::TypedKernel)'s source. Each type is declared once,
/// after the types of its fields.
///
/// The kernel creates this, and passes it to the [`Param`] implementation of its struct.
#[derive(Debug, Default)]
pub struct Declarations {
    /// The name and the source of each declaration so far.
    added: Vec<(&'static str, String)>,
    source: String,
}

impl Declarations {
    /// Declarations that start with `loads.cuh`, which the structs of this crate need.
    pub(crate) fn with_loads() -> Self {
        let mut declarations = Self::default();
        declarations.add("loads.cuh", include_str!("loads.cuh"));
        declarations
    }

    /// Declares a C++ struct, and returns its name. If another struct has that name already, the kernel fails to
    /// compile.
    ///
    /// Each of `fields` is a C++ type and a field name, and takes a whole number of 64-bit words. Each of `constants`
    /// is a line from [`Constant::declaration`]. `methods` is the name and the text of a C++ file. If it is given,
    /// the fields go in a struct `<name>Fields`, and the file must define the struct `name` by deriving from that.
    pub fn add_struct(
        &mut self,
        name: &'static str,
        fields: &[(String, &str)],
        constants: &[String],
        methods: Option<(&str, &str)>,
    ) -> String {
        let mut source = constants.concat();
        _ = writeln!(source, "struct {name}{} {{", if methods.is_some() { "Fields" } else { "" });
        for (type_name, field) in fields {
            _ = writeln!(source, "  alignas(8) {type_name} {};", field.trim_start_matches("r#"));
        }
        source += "};\n";
        if let Some((file, text)) = methods {
            _ = write!(source, "#line 1 {file:?}\n{text}");
        }
        self.add(name, &source)
    }

    /// The declarations as source, after an include of `cuarrow.cuh`.
    pub(crate) fn into_source(self) -> String {
        format!("#include \"cuarrow.cuh\"\nusing namespace cuarrow;\n{}", self.source)
    }

    /// Adds `source` under a name, unless it has been added already. Returns the name.
    pub(crate) fn add(&mut self, name: &'static str, source: &str) -> String {
        match self.added.iter().find(|(other, _)| *other == name) {
            Some((_, other)) if other == source => {}
            Some(_) => _ = writeln!(self.source, "#error two structs are named {name}"),
            None => {
                self.added.push((name, source.into()));
                _ = write!(self.source, "#line 1 {name:?}\n{source}");
            }
        }
        name.into()
    }
}

/// A type that a constant in [`kernel_params!`](crate::kernel_params) can have: `bool`, `usize`, or an integer of 32
/// or 64 bits. Its `Display` text must be a C++ literal.
pub trait Constant: Display {
    /// The C++ type.
    const TYPE: &str;
    /// The suffix that a C++ literal of this type needs, such as `ull`.
    const SUFFIX: &str = "";

    /// The line of C++ that declares a `constexpr` with this name and value.
    fn declaration(&self, name: &str) -> String {
        format!("constexpr {} {name} = {self}{};\n", Self::TYPE, Self::SUFFIX)
    }
}

macro_rules! constants {
    ($($rust:ty => $cxx:literal $($suffix:literal)?),+) => {$(
        impl Constant for $rust {
            const TYPE: &str = $cxx;
            $(const SUFFIX: &str = $suffix;)?
        }
    )+};
}

// A `usize` is declared `auto`, so it is an `int` if it fits one. That keeps the arithmetic of a kernel's loops in 32
// bits.
constants!(bool => "bool", i32 => "i32", u32 => "u32", i64 => "i64", u64 => "u64" "ull", usize => "auto");

/// Declares a kernel's parameters and constants once, for Rust and for C++. A
/// [`TypedKernel`](crate::TypedKernel) puts the C++ in front of its source, so the two cannot differ.
///
/// Each field is a [`Param`]. Constants follow the struct, and are `bool`, `usize`, or integers of 32 or 64 bits.
/// A `usize` constant is an `int` in C++ if it fits one.
///
/// ```
/// use cuarrow_compute::{In, Out, kernel_params};
///
/// kernel_params! {
///     struct Clamp<'a> {
///         values: In<'a, i32>,
///         out: Out<'a, i32>,
///         rows: usize,
///     }
///     const HIGHEST: i32 = 100;
/// }
/// ```
#[macro_export]
macro_rules! kernel_params {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )+) => {$(
        $crate::kernel_params! {
            @one [] []
            $(#[$attribute])*
            $visibility struct $name $(<$lifetime>)? { $($(#[$field_attribute])* $field_visibility $field: $type),+ }
        }
    )+};
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? { $($fields:tt)+ }
        with $methods:literal;
        $($constants:tt)*
    ) => {
        $crate::kernel_params! {
            @one [$methods] [$($constants)*] $(#[$attribute])* $visibility struct $name $(<$lifetime>)? { $($fields)+ }
        }
    };
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? { $($fields:tt)+ }
        $($constants:tt)+
    ) => {
        $crate::kernel_params! {
            @one [] [$($constants)+] $(#[$attribute])* $visibility struct $name $(<$lifetime>)? { $($fields)+ }
        }
    };
    (
        @one [$($methods:literal)?]
        [$($(#[$constant_attribute:meta])* $constant_visibility:vis const $constant:ident: $constant_type:ty = $value:expr;)*]
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name $(<$lifetime>)? { $($(#[$field_attribute])* $field_visibility $field: $type),+ }

        $($(#[$constant_attribute])* $constant_visibility const $constant: $constant_type = $value;)*

        impl $(<$lifetime>)? $crate::Params for $name $(<$lifetime>)? {
            type Borrowing<'borrow> = $crate::kernel_params!(@borrowing 'borrow $name $($lifetime)?);
        }

        impl $(<$lifetime>)? $crate::Param for $name $(<$lifetime>)? {
            const WORDS: usize = 0 $(+ <$type as $crate::Param>::WORDS)+;

            fn declare(declarations: &mut $crate::params::Declarations) -> String {
                let fields = [$((<$type as $crate::Param>::declare(declarations), stringify!($field))),+];
                let constants = [$($crate::params::Constant::declaration(&$constant, stringify!($constant))),*];
                let methods = None$(.or(Some(($methods, include_str!($methods)))))?;
                declarations.add_struct(stringify!($name), &fields, &constants, methods)
            }

            fn write(&self, arguments: &mut $crate::params::Arguments) {
                $($crate::Param::write(&self.$field, arguments);)+
            }
        }
    };
    (@borrowing $borrow:lifetime $name:ident) => { $name };
    (@borrowing $borrow:lifetime $name:ident $lifetime:lifetime) => { $name<$borrow> };
}

/// Declares an enum for Rust and for C++, where it is an `enum class`.
macro_rules! kernel_enum {
    ($(#[$attribute:meta])* $visibility:vis enum $name:ident { $($(#[$variant_attribute:meta])* $variant:ident),+ $(,)? }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility enum $name { $($(#[$variant_attribute])* $variant),+ }

        impl $crate::Param for $name {
            fn declare(declarations: &mut $crate::kernel::Declarations) -> String {
                let source = concat!("enum class ", stringify!($name), " { ", $(stringify!($variant), ", ",)+ "};\n");
                declarations.add(stringify!($name), source)
            }

            fn write(&self, arguments: &mut $crate::kernel::Arguments) {
                arguments.word(*self as u64);
            }
        }
    };
}

pub(crate) use kernel_enum;

macro_rules! buffers {
    ($($buffer:ty),+) => {$(
        impl Param for $buffer {
            fn declare(_: &mut Declarations) -> String {
                "const u8*".into()
            }

            fn write(&self, arguments: &mut Arguments) {
                arguments.pointer(|stream| Ok(self.ptr(stream)?.address()));
            }
        }
    )+};
}

buffers!(Buffer, BufferMut);

macro_rules! optional_buffers {
    ($($buffer:ty),+) => {$(
        impl Param for Option<$buffer> {
            fn declare(declarations: &mut Declarations) -> String {
                Buffer::declare(declarations)
            }

            fn write(&self, arguments: &mut Arguments) {
                match self {
                    Some(buffer) => buffer.write(arguments),
                    None => arguments.word(0),
                }
            }
        }
    )+};
}

optional_buffers!(Buffer, &Buffer, &BufferMut);

macro_rules! numbers {
    ($($rust:ty => $cxx:literal),+) => {$(
        impl Param for $rust {
            fn declare(_: &mut Declarations) -> String {
                $cxx.into()
            }

            fn write(&self, arguments: &mut Arguments) {
                let mut word = [0; 8];
                word[..size_of::<Self>()].copy_from_slice(&self.to_ne_bytes());
                arguments.word(u64::from_ne_bytes(word));
            }
        }
    )+};
}

numbers!(i8 => "i8", i16 => "i16", i32 => "i32", i64 => "i64", usize => "i64", f32 => "f32", f64 => "f64");
numbers!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64");

impl Param for bool {
    fn declare(_: &mut Declarations) -> String {
        "bool".into()
    }

    fn write(&self, arguments: &mut Arguments) {
        u8::from(*self).write(arguments);
    }
}

impl<T: Param> Param for &T {
    const WORDS: usize = T::WORDS;

    fn declare(declarations: &mut Declarations) -> String {
        T::declare(declarations)
    }

    fn write(&self, arguments: &mut Arguments) {
        T::write(self, arguments);
    }
}

/// A list of up to `CAPACITY` items that is passed by value. A kernel reads it through `count` and `[index]`.
pub(crate) struct BoundedVec<T, const CAPACITY: usize>(pub(crate) Vec<T>);

impl<T, const CAPACITY: usize> FromIterator<T> for BoundedVec<T, CAPACITY> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T: Param, const CAPACITY: usize> Param for BoundedVec<T, CAPACITY> {
    const WORDS: usize = 1 + CAPACITY * T::WORDS;

    fn declare(declarations: &mut Declarations) -> String {
        const SOURCE: &str = "template <class T, int CAPACITY> struct BoundedVec {
  i64 count;
  struct { alignas(8) T item; } slots[CAPACITY];
  __device__ const T& operator[](i64 index) const { return slots[index].item; }
};\n";
        format!("{}<{}, {CAPACITY}>", declarations.add("BoundedVec", SOURCE), T::declare(declarations))
    }

    fn write(&self, arguments: &mut Arguments) {
        let unused = CAPACITY.checked_sub(self.0.len());
        let unused = arguments.try_step(|_| {
            unused.ok_or_else(|| invalid("a list in a kernel's parameters has too many items"))
        });
        self.0.len().write(arguments);
        self.0.iter().for_each(|item| item.write(arguments));
        arguments.zeros(unused.unwrap_or(0) * T::WORDS);
    }
}
