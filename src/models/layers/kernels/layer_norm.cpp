// Layer normalisation, with the residual sum before it fused in.
//
// A row's sums are long chains of dependent instructions, so each stage runs on a few rows before the next begins.
#include "models/layers/kernels/training.h"

namespace headwise::layers::HEADWISE_ISA {

void normalize(const Norm& norm, Matrix first_term, Matrix second_term, Matrix shift, float epsilon, Matrix y) {
  const Matrix x = norm.x;
  const Range columns{0, x.columns};
  const float share = 1 / static_cast<float>(x.columns);
  const float* scale = norm.scale.data;
  for (Index first = 0; first < x.rows; first += float_lanes) {
    const Index count = smaller(float_lanes, x.rows - first);
    Floats sums[float_lanes] = {};
    for (Index i = 0; i < count; ++i) {
      const Index start = (first + i) * x.stride();
      Floats sum{};
      for_each_vector(columns, [&](Index column, auto inside) HEADWISE_LAMBDA {
        const Index at = start + column;
        if (first_term.data != nullptr) store(x.data + at, load(first_term.data + at) + load(second_term.data + at));
        sum += inside(load(x.data + at));
      });
      sums[i] = sum;
    }
    const Floats means = sum_each<float>(sums) * share;
    for (Index i = 0; i < count; ++i) {
      const float* row = x.row(first + i);
      const Floats mean = splat(means[i]);
      Floats sum{};
      for_each_vector(columns, [&](Index column, auto inside) HEADWISE_LAMBDA {
        const Floats centred = inside(load(row + column) - mean);
        sum = multiply_add(centred, centred, sum);
      });
      sums[i] = sum;
    }
    const Floats reciprocals = 1.0F / square_root(sum_each<float>(sums) * share + epsilon);
    for (Index i = 0; i < count; ++i) {
      const float* row = x.row(first + i);
      float* result = y.row(first + i);
      const float mean = norm.moments.row(first + i)[0] = means[i];
      const float reciprocal = norm.moments.row(first + i)[1] = reciprocals[i];
      for_each_vector(columns, [&](Index column, auto inside) HEADWISE_LAMBDA {
        const Floats standard = (load(row + column) - mean) * reciprocal;
        store(result + column, inside(multiply_add(standard, load(scale + column), load(shift.data + column))));
      });
    }
  }
}

// With z the standardised x and g = dy·scale: dx = (g − mean(g) − z·mean(g·z)) / deviation.
void normalize_backward(const Norm& norm, Matrix dy, Destination dx) {
  const Matrix x = norm.x;
  const float share = 1 / static_cast<float>(x.columns);
  const float* scale = norm.scale.data;
  const auto for_row = [&](Index row, const auto& body) HEADWISE_LAMBDA {
    const float mean = norm.moments.row(row)[0];
    const float reciprocal = norm.moments.row(row)[1];
    const Index start = row * x.stride();
    for_each_vector({0, x.columns}, [&](Index column, auto inside) HEADWISE_LAMBDA {
      const Index at = start + column;
      body(at, (load(x.data + at) - mean) * reciprocal, load(dy.data + at) * load(scale + column), inside);
    });
  };
  for (Index first = 0; first < x.rows; first += float_lanes) {
    const Index count = smaller(float_lanes, x.rows - first);
    Floats sums[float_lanes] = {};
    Floats dots[float_lanes] = {};
    for (Index i = 0; i < count; ++i) {
      Floats sum{};
      Floats dot{};
      for_row(first + i, [&](Index, Floats z, Floats g, auto) HEADWISE_LAMBDA {
        sum += g;
        dot = multiply_add(g, z, dot);
      });
      sums[i] = sum;
      dots[i] = dot;
    }
    const Floats means = sum_each<float>(sums) * share;
    const Floats slopes = sum_each<float>(dots) * -share;
    for (Index i = 0; i < count; ++i) {
      const float reciprocal = norm.moments.row(first + i)[1];
      const Floats mean = splat(means[i]);
      const Floats slope = splat(slopes[i]);
      for_row(first + i, [&](Index at, Floats z, Floats g, auto inside) HEADWISE_LAMBDA {
        store_or_add(dx.data + at, dx.adds, inside(multiply_add(z, slope, g - mean) * reciprocal));
      });
    }
  }
}

void norm_weight_gradients(const Norm& norm, Matrix dy, Range columns, Destination dscale, Destination dshift) {
  const Index stride = dy.stride();
  in_steps<4>(ceil_div(columns.size(), float_lanes), [&]<int Count>(Constant<Count>, Index vector) HEADWISE_LAMBDA {
    const Index column = columns.begin + vector * float_lanes;
    Floats scales[Count] = {};
    Floats shifts[Count] = {};
    for (Index row = 0; row < dy.rows; ++row) {
      const float* moments = norm.moments.row(row);
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        const Index at = row * stride + column + i * float_lanes;
        const Floats gradient = load(dy.data + at);
        scales[i] = multiply_add(gradient, (load(norm.x.data + at) - moments[0]) * moments[1], scales[i]);
        shifts[i] += gradient;
      }
    }
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
      store_or_add(dscale.data + column + i * float_lanes, dscale.adds, scales[i]);
      store_or_add(dshift.data + column + i * float_lanes, dshift.adds, shifts[i]);
    }
  });
}

}  // namespace headwise::layers::HEADWISE_ISA
