//! Choosing the accumulators for a grouping's measures, and generating the source that uses them.

use std::collections::HashMap;
use std::fmt::Write;

use arrow_buffer::i256;
use arrow_schema::DataType;

use crate::cuda::codegen::source::cuda_type;
use crate::plan::totals::{range_of, scale_of, to_five_words};
use crate::plan::{Function, Grouping, Measure, Moment};

/// The accumulators of accumulators.cuh that a grouping needs. Measures that add up the same values share one.
///
/// An accumulator's state is some words. Its *hot* words lie in its group's slot. Its *cold* words are seldom used,
/// and lie after all the slots.
#[derive(Default)]
pub(super) struct Accumulators {
    /// For each measure, whether its result may be null.
    pub(super) may_be_null: Vec<bool>,
    /// Whether any sum has a result type with a smaller range than `Int64`. Any other sum fits its type unless a cold
    /// word is in use.
    pub(super) has_narrow_sum: bool,
    /// The C++ name of each accumulator, keyed by its kind and its arguments.
    names: HashMap<String, String>,
    /// A letter for each hot word, and a letter for each cold word, which tell `merge_words` how to merge it.
    merge_codes: [String; 2],
    /// This field and the next three are pieces of C++, with a line for each accumulator or measure.
    types: String,
    adds: String,
    merges: String,
    results: String,
}

impl Accumulators {
    /// `nullable` says whether each output of the program may be null.
    pub(super) fn of(grouping: &Grouping, nullable: &[bool]) -> Self {
        let mut all = Self::default();
        for (index, measure) in grouping.measures.iter().enumerate() {
            let (value, is_valid) = all.result_of(measure, grouping, nullable);
            all.may_be_null.push(is_valid != "true");
            let type_name = cuda_type(measure.stored_type());
            _ = writeln!(
                all.results,
                "  {{ Fault fault = 0; Nullable<{type_name}> result = {{{value}, {is_valid}}}; sink.put({index}, result, fault); }}"
            );
        }
        all
    }

    pub(super) fn hot_words(&self) -> usize {
        self.merge_codes[0].len()
    }

    pub(super) fn cold_words(&self) -> usize {
        self.merge_codes[1].len()
    }

    /// Declares `add_row`, `merge_state` and `emit_results`.
    pub(super) fn functions(&self) -> String {
        let (Self { types, adds, merges, results, .. }, merge_codes) = (self, self.merge_codes.concat());
        format!(
            "{types}template <class S>\n\
             __device__ __forceinline__ void add_row(const S& state, const Row& row, u32 number, const Operands& in) {{\n{adds}}}\n\
             template <class S, class From>\n\
             __device__ __forceinline__ void merge_state(const S& state, const From& from, const Operands& in) {{\n\
             merge_words(state, from, \"{merge_codes}\");\n{merges}}}\n\
             template <class From, class Sink>\n\
             __device__ __forceinline__ void emit_results(const From& from, const Operands& in, const Sink& sink) {{\n{results}}}\n"
        )
    }

    /// The C++ for a measure's value, and the C++ for whether that value is valid.
    fn result_of(&mut self, measure: &Measure, grouping: &Grouping, nullable: &[bool]) -> (String, String) {
        let operand = |at: usize| measure.operands.get(at).map(|output| format!("row.value{output}"));
        let (value, may_be_null) =
            (operand(0).unwrap_or_default(), measure.operands.first().is_some_and(|&at| nullable[at]));
        let weight = operand(1).map_or("1".into(), |count| format!("{count}.value"));
        let counted =
            if may_be_null { format!("{value}.valid, {weight}") } else { format!("true, {weight}") };
        let count = |all: &mut Self| all.add("Count", &counted, ["i", ""], |hot, _| format!("{hot}"));
        // Every group has at least one row, except for the single group of a query with no keys.
        let has_values = |all: &mut Self| match may_be_null || grouping.keys.is_empty() {
            true => format!("{}::of(from) > 0", count(all)),
            false => "true".into(),
        };
        let value_type = &measure.value_type;
        let to = measure.field.data_type();
        match measure.function {
            Function::Count => (format!("{}::of(from)", count(self)), "true".into()),
            Function::Sum(_) | Function::Mean if value_type.is_floating() => {
                let sum = self.add("FloatSum", &format!("{value}, {weight}"), ["f", "f"], |hot, cold| {
                    format!("{hot}, {cold}")
                });
                let is_mean = measure.function == Function::Mean;
                let divisor = if is_mean { format!("f64({}::of(from))", count(self)) } else { "1".into() };
                (format!("{sum}::divided(from, {divisor})"), has_values(self))
            }
            Function::Sum(_) => {
                let (sum, digits) = self.exact_sum(&value, value_type);
                self.has_narrow_sum |= matches!(to, DataType::Decimal32(..) | DataType::Decimal64(..));
                let words = (digits / 2).max(to.primitive_width().unwrap_or(8) / 8).max(1) + 1;
                let ([least, greatest], to) = (range_of(to).map(|bound| wide(bound, words)), cuda_type(to));
                (format!("{sum}::checked<{to}>(from, {least}, {greatest}, fault)"), has_values(self))
            }
            Function::Mean => {
                let ((sum, _), scale) = (self.exact_sum(&value, value_type), i32::from(scale_of(value_type)));
                let (operator, power) = (if scale < 0 { '*' } else { '/' }, 10_f64.powi(scale.abs()));
                let mean =
                    format!("{sum}::as_float(from) {operator} {power:e} / f64({}::of(from))", count(self));
                (mean, has_values(self))
            }
            Function::Moment(moment) => {
                let count = count(self);
                let [variance, rest] =
                    [2, 3].map(|at| operand(at).map_or("0".into(), |operand| format!("{operand}.value")));
                let arguments = format!("{value}, {weight}, {variance}, {rest}");
                let moments =
                    self.add("Moments", &arguments, ["-----", ""], |hot, _| format!("{hot}, {count}"));
                let (result, ddof) = match moment {
                    Moment::Mean => (format!("{moments}::mean(from).high"), 0),
                    Moment::MeanResidual => (format!("{moments}::mean(from).low"), 0),
                    Moment::Variance { ddof } => (format!("{moments}::variance(from, {ddof})"), ddof),
                    Moment::StandardDeviation { ddof } => {
                        (format!("sqrt({moments}::variance(from, {ddof}))"), ddof)
                    }
                };
                (result, format!("{count}::of(from) > {ddof}"))
            }
            Function::Min | Function::Max | Function::Any | Function::All => {
                let is_max = matches!(measure.function, Function::Max | Function::Any);
                if measure.source.is_none() && value_type.primitive_width().is_none_or(|width| width <= 8) {
                    let best = self.add(&format!("BestNumber {is_max}"), &value, ["m", ""], |hot, _| {
                        format!("{hot}, {is_max}")
                    });
                    return (format!("{best}::of<{}>(from)", cuda_type(to)), has_values(self));
                }
                let (arguments, output) = (format!("{value}, number, in"), measure.operands[0]);
                let best = self.add(&format!("BestRow {is_max}"), &arguments, ["-", ""], |hot, _| {
                    format!("{hot}, {is_max}, &Row::value{output}")
                });
                let result = if measure.source.is_some() { "row(from)" } else { "of(from, in)" };
                (format!("{best}::{result}.value"), format!("{best}::row(from).valid"))
            }
        }
    }

    /// Adds an `ExactSum`. Returns its name, and its number of 32-bit digits.
    fn exact_sum(&mut self, value: &str, value_type: &DataType) -> (String, usize) {
        let digits = value_type.primitive_width().unwrap_or(1).div_ceil(4);
        (
            self.add("ExactSum", value, ["i", &"i".repeat(digits - 1)], |hot, cold| {
                format!("{hot}, {cold}, {digits}")
            }),
            digits,
        )
    }

    /// Returns the name of an accumulator, and adds it unless there is already one with this `kind` and these
    /// `arguments`.
    ///
    /// `kind` starts with the name of a template in accumulators.cuh. `arguments` is what each row passes to its
    /// `add`. `hot` and `cold` have a merge code for each of its words. `parameters` makes the template's parameters
    /// from the positions of its first hot word and its first cold word.
    fn add(
        &mut self,
        kind: &str,
        arguments: &str,
        [hot, cold]: [&str; 2],
        parameters: impl FnOnce(usize, String) -> String,
    ) -> String {
        let (key, name) = (format!("{kind} {arguments}"), format!("A{}", self.names.len()));
        if let Some(known) = self.names.get(&key) {
            return known.clone();
        }
        let parameters = parameters(self.hot_words(), format!("HOT_WORDS + {}", self.cold_words()));
        _ = writeln!(self.types, "using {name} = {}<{parameters}>;", kind.split(' ').next().unwrap_or(kind));
        _ = writeln!(self.adds, "  {name}::add(state, {arguments});");
        if hot.contains('-') {
            _ = writeln!(self.merges, "  {name}::merge(state, from, in);");
        }
        self.merge_codes[0] += hot;
        self.merge_codes[1] += cold;
        self.names.insert(key, name.clone());
        name
    }
}

/// The C++ for an integer as a `WideInt` of up to five words.
fn wide(integer: i256, words: usize) -> String {
    let listed: Vec<_> = to_five_words(integer)[..words].iter().map(|word| format!("{word}ull")).collect();
    format!("WideInt<{words}>{{{{{}}}}}", listed.join(", "))
}
