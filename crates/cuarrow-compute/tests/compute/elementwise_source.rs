//! What the source of an element-wise function may say. It must mean the same to both compilers.

use std::f64::consts::PI;

use crate::support::*;

device_tests![
    maths_is_as_in_rust,
    functions_take_any_mix_of_numbers,
    text_is_pushed_and_compared_as_c_writes_it,
    a_function_makes_its_own_rows_null,
    statements_are_told_from_an_expression,
    mistakes_do_not_compile,
];

/// The values of a function of `x`. Where there is NVRTC, it must also compile for a GPU.
fn values_of(rig: &Rig, source: &str, x: &dyn Array, output: DataType) -> Result<ArrayRef> {
    let function = try_function(&[("x", x.data_type().clone())], source, output)?;
    if std::env::var_os("CUARROW_NVRTC_TESTS").is_some() {
        function.check(90)?;
    }
    function.apply(&[&rig.upload_array(x)], &rig.ctx, &rig.out)?.to_host(&rig.ctx)
}

fn maths_is_as_in_rust(device: &Device) {
    let (rig, inputs) =
        (Rig::new(device), Float64Array::from_iter_values((-20..20).map(|eighths| f64::from(eighths) / 8.0)));
    let check = |terms: &str, expected_terms: fn(f64) -> f64| {
        let source = format!("sinpi(x) + sqrt(fabs(x)) + pow(2, x) + floor(x) + {terms}");
        let found = values_of(&rig, &source, &inputs, DataType::Float64).unwrap();
        for (&x, found) in inputs.values().iter().zip(found.as_primitive::<Float64Type>().values()) {
            let expected = (x * PI).sin() + x.abs().sqrt() + x.exp2() + x.floor() + expected_terms(x);
            assert!((found - expected).abs() < 1e-14, "{found} at {x}");
        }
    };
    check("2 * cospi(x) + max(x, 0.5) + expf(1) * isnan(x)", |x| 2.0 * (x * PI).cos() + x.max(0.5));
    check("2 * cos(M_PI * x) + max(x, 0) + isnan(x) + min(NAN, 1)", |x| {
        2.0 * (x * PI).cos() + x.max(0.0) + 1.0
    });
}

fn functions_take_any_mix_of_numbers(device: &Device) {
    let unary = "sqrt rsqrt cbrt fabs exp exp2 exp10 expm1 log log2 log10 log1p logb sin cos tan asin acos atan sinh \
        cosh tanh asinh acosh atanh sinpi cospi erf erfc tgamma lgamma floor ceil trunc round rint nearbyint";
    let binary = "pow atan2 hypot fmod remainder fmin fmax fdim copysign nextafter";
    let mut calls: Vec<_> =
        unary.split(' ').map(|name| format!("{name}(x)) == 8 && sizeof({name}(f)")).collect();
    calls.extend(binary.split(' ').map(|name| format!("{name}(f, 2.0)) == 8 && sizeof({name}(f, x)")));
    let checks: String = calls.iter().map(|call| format!("static_assert(sizeof({call}) == 4);\n")).collect();
    let source = format!(
        "f32 f = x;\n{checks}return sqrt(x) + min(x, 3) + max(u8(x), -1) + abs(u64(x)) + abs(i128(-x)) + fma(x, 2, f) + \
         lround(x) + isfinite(x);"
    );
    let found = values_of(&Rig::new(device), &source, &Int64Array::from(vec![1, 16]), DataType::Int64);
    assert_eq!(*found.unwrap(), Int64Array::from(vec![10, 120]));
}

fn text_is_pushed_and_compared_as_c_writes_it(device: &Device) {
    let rig = Rig::new(device);
    let source = r#"const char months[][5] = {"May", "June"}, marks[2] = {'<', '>'};
        out.push(months[x == "b"]);
        out.push(x != "a" ? " not a" : "");
        out.push(marks);
        out.push({x.data, min(x.len, 1)});"#;
    let found = values_of(&rig, source, &StringArray::from(vec!["a", "b", "ab"]), DataType::Utf8);
    assert_eq!(*found.unwrap(), StringArray::from(vec!["May<>a", "June not a<>b", "May not a<>a"]));

    let numbers = [0, 7, -10, i64::MIN, i64::MAX];
    let found = values_of(&rig, "out.push_digits(x);", &Int64Array::from(numbers.to_vec()), DataType::Utf8);
    assert_eq!(*found.unwrap(), StringArray::from_iter_values(numbers.map(|number| number.to_string())));
}

fn a_function_makes_its_own_rows_null(device: &Device) {
    let (rig, x) = (Rig::new(device), Int32Array::from(vec![4, 0, 3]));
    let quotients = values_of(&rig, "x == 0 ? null_row() : 12 / x", &x, DataType::Int32).unwrap();
    assert_eq!(*quotients, Int32Array::from(vec![Some(3), None, Some(4)]));

    let source = r#"out.push("ab"); if (x == 0) return null_row();"#;
    let text = values_of(&rig, source, &x, DataType::Utf8).unwrap();
    assert_eq!(*text, StringArray::from(vec![Some("ab"), None, Some("ab")]));
    let lists = values_of(&rig, source, &x, DataType::new_list(DataType::Utf8, true)).unwrap();
    assert!(lists.is_null(1));
    assert_eq!(**lists.as_list::<i32>().values(), StringArray::from(vec!["ab", "ab"]));
}

fn statements_are_told_from_an_expression(device: &Device) {
    let (rig, x) = (Rig::new(device), Int32Array::from(vec![1]));
    for source in [
        "x + 1 // return;",
        "i32{x + 1}",
        r#"return x + sizeof "\"//" / 4 + 0 * '"'; // end"#,
        "return x + 1; /* no\nmore */",
        "if (x) { return 2; } else { return 0; } // é",
    ] {
        assert_eq!(
            *values_of(&rig, source, &x, DataType::Int32).unwrap(),
            Int32Array::from(vec![2]),
            "{source}"
        );
    }
}

fn mistakes_do_not_compile(device: &Device) {
    let (rig, x) = (Rig::new(device), Int64Array::from(vec![1]));
    for (source, output, cause) in [
        ("x + 1;", DataType::Int64, "must `return`"),
        ("if (x) return 1;", DataType::Int64, "non-void"),
        ("out.push(x);", DataType::Utf8, "push_digits"),
        ("out.push_digits(x / 2.0);", DataType::Utf8, "takes an integer"),
    ] {
        assert_fails(values_of(&rig, source, &x, output), ErrorKind::InvalidArgument, cause);
    }
}
