// Making structs and kernels callable from Python, with named arguments.
//
// A pointer crosses as a plain address, since converting a tensor takes longer than a small kernel runs. The only
// caller, tokenbus_worker.backends.cpu, owns that memory and is responsible for its shapes.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <type_traits>

#include "binding/engine.h"

namespace nb = nanobind;

// The type in which Python passes a T.
template <class T>
using PythonType = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

template <class T>
T from_python(PythonType<T> value) {
    if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(value);
    } else {
        return value;
    }
}

template <class Struct, class T>
struct Field {
    const char* name;
    T Struct::* member;
};

template <class Struct, class T>
Field<Struct, T> field(const char* name, T Struct::* member) {
    return {name, member};
}

// Binds a struct as a class whose constructor requires each field as a keyword.
template <class Struct, class... Types>
void bind_struct(nb::module_& module, const char* name, Field<Struct, Types>... fields) {
    auto construct = [fields...](Struct* self, PythonType<Types>... values) {
        new (self) Struct{};
        ((self->*fields.member = from_python<Types>(values)), ...);
    };
    nb::class_<Struct>(module, name).def("__init__", construct, nb::kw_only(), nb::arg(fields.name)...);
}

// Binds a kernel as a method of Engine. `names` are those of its parameters after the thread pool.
// The arguments are copied, so a captured call does not depend on the Python objects that carried them.
template <class... Types>
void bind_kernel(nb::class_<Engine>& engine_class, const char* name, void (*kernel)(ThreadPool&, Types...),
                 auto... names) {
    auto launch = [kernel](Engine& engine, PythonType<Types>... values) {
        engine.launch([=](ThreadPool& pool) { kernel(pool, from_python<Types>(values)...); });
    };
    engine_class.def(name, launch, nb::arg(names)...);
}
