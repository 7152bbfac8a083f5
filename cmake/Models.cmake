# headwise::models: the .neural language, its trainer and its file.

foreach(folder IN ITEMS store layers language runtime)
  headwise_add_folder(models ${folder})
endforeach()
headwise_add_kernels(models layers/kernels)
headwise_add_library(headwise_models models ${models_objects})
target_link_libraries(headwise_models PUBLIC headwise_engine)

# The arithmetic is in the layers and their kernels.
target_compile_options(headwise_models_runtime PRIVATE ${warm_optimisation})
target_compile_options(headwise_models_language PRIVATE ${cold_optimisation})
target_compile_options(headwise_models_store PRIVATE ${cold_optimisation})
target_include_directories(headwise_models_layers PRIVATE ${generated_headers})
