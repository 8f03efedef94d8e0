<!-- Six concrete buildings on flat ground. -->
<scene version="2.1.0">
  <bsdf type="itu-radio-material" id="concrete">
    <string name="type" value="concrete"/>
    <float name="thickness" value="0.3"/>
  </bsdf>
  <shape type="obj" id="ground">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="400 300 1"/><translate value="0 0 -1"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-0">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="50 45 20"/><translate value="-105 40 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-1">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="60 45 25"/><translate value="-20 40 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-2">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="45 40 15"/><translate value="110 0 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-3">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="55 45 18"/><translate value="-100 -50 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-4">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="50 50 30"/><translate value="-15 -50 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
  <shape type="obj" id="building-5">
    <string name="filename" value="block.obj"/>
    <boolean name="face_normals" value="true"/>
    <transform name="to_world"><scale value="40 45 22"/><translate value="50 -45 0"/></transform>
    <ref id="concrete" name="bsdf"/>
  </shape>
</scene>
